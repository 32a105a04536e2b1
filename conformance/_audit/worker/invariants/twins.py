"""Finding a model's copies, such as a moving average or a target network."""

from collections.abc import Collection, Iterator

from conformance._audit.worker.sites import Names


def twins(names: Names, optimized: Collection[int]) -> Iterator[dict[str, str]]:
    """For each module that no optimizer holds, and that is built as one which some optimizer does:
    the other's name for each of its tensors."""
    inside: dict[str, dict[str, str]] = {}
    for name in names.tensors:
        words = name.split(".")
        for count in range(1, len(words)):
            inside.setdefault(".".join(words[:count]), {})[".".join(words[count:])] = name

    def form(path: str) -> tuple[object, ...]:
        return tuple((k, *names.tensors[x].shape) for k, x in inside[path].items())

    is_held = {
        k: any(id(names.tensors[x]) in optimized for x in own.values()) for k, own in inside.items()
    }
    trained = {form(path): path for path in reversed(inside) if is_held[path]}
    found: list[str] = []
    for path in (x for x in inside if not is_held[x] and form(x) in trained):
        other = trained[form(path)]
        # Within one model, only a whole branch counts, and not one layer among others.
        is_branch = "." not in path or any("." in x for x in inside[path])
        if is_branch and not any(path.startswith(f"{x}.") for x in found):
            found.append(path)
            yield {name: inside[other][key] for key, name in inside[path].items()}
