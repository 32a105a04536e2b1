"""``assert_kernel``: the operator search, for a user's kernel and their reference."""
