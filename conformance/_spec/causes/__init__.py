"""Why a tensor is wrong: fitting hypotheses to it. Each operator's own are in its file."""
