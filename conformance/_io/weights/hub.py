"""Fetching a model's weights from Hugging Face, through its client and its cache."""

from pathlib import Path

from conformance._core.errors import CannotJudge

FILES = ("model.safetensors", "pytorch_model.bin")


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    model, _, revision = name.partition("@")
    reasons = []
    for file in FILES:
        try:
            return Path(hf_hub_download(model, file, revision=revision or None))
        # The client passes on the errors of whichever HTTP library it uses.
        except Exception as error:
            reasons.append(next(iter(str(error).strip().splitlines()), type(error).__name__))
    raise CannotJudge(
        f"`{name}` is no file here, and Hugging Face gave no {' or '.join(FILES)} for it "
        f"({reasons[0]}). Correct --weights, or check the network and `hf auth login`."
    )
