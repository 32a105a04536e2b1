"""A model that is split among ranks, with gloo on this machine."""

from textwrap import dedent

import pytest

from benchmarks.audit.parallel import FAULTS, RIGHT

SLOW = pytest.mark.slow
AT_THE_LOSS = "gathered_gradient_summed"
"""A factor that every gradient has cannot be placed."""


def cases(names, *quick):
    return [pytest.param(x, marks=() if x in quick else SLOW) for x in names]


@pytest.mark.parametrize("name", cases(RIGHT, "by_hand_sp"))
def test_a_right_split_conforms_against_one_process(audit, name):
    result = RIGHT[name].run(audit, steps=1 if name == "by_hand_sp" else 2)
    assert set(result["statuses"]) == {0}, result
    assert "results of collectives" in result["summary"]


@pytest.mark.parametrize("name", cases(["tp_sp", "pp_tied", "by_hand", "by_hand_ddp", "ep"]))
def test_a_right_split_conforms_by_itself(audit, name):
    result = RIGHT[name].run(audit, alone=True)
    assert set(result["statuses"]) == {0}, result
    assert "Only --against shows" in result["notices"][0]


@pytest.mark.parametrize("name", cases(FAULTS))
def test_a_fault_is_placed(audit, name):
    result = FAULTS[name].run(audit, name)
    assert set(result["statuses"]) == {1}, result
    assert FAULTS[name].is_placed(result["findings"]) == (name != AT_THE_LOSS), result


WITHOUT_A_TRUSTED_RUN = {
    "input_gradient_unreduced": ("differs", "lacks an all-reduce in its backward"),
    "clipped_by_own_norm": ("differs", "clip by different factors"),
    "tied_unreduced": ("differs", "an all-reduce is missing"),
    "router_unreduced": ("differs", "an all-reduce is missing"),
    "not_awaited": ("differs", "Wait for an asynchronous collective"),
    "first_norm_unreduced": ("inconclusive", "right only if they are shards"),
}


@pytest.mark.parametrize("name", cases(WITHOUT_A_TRUSTED_RUN, "input_gradient_unreduced"))
def test_ranks_alone_show_a_fault(audit, name):
    result, (verdict, text) = FAULTS[name].run(audit, name, alone=True), WITHOUT_A_TRUSTED_RUN[name]
    said = " ".join([result["doubt"], *(x["cause"] for x in result["findings"][:1])])
    assert (result["verdict"], text in said) == (verdict, True), said


COMMUNICATING = """
import os, torch.distributed as dist
ranks, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
dist.init_process_group("gloo")
def summed(x):
    print("all-reduce", flush=True)
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))
    return x
def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(ranks)], x)
    return torch.cat(parts)
wrapped = nn.parallel.DistributedDataParallel(model)
model[1].forward = %s
for step in range(4):
    optimizer.zero_grad()
    x = torch.randn(16, 8, generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    wrapped(x).square().mean().backward()
    optimizer.step()
"""
GATHERS = "custom(gathered, lambda dy, x: %s * summed(dy).chunk(ranks)[rank])"
CHAINED = """custom(
    lambda x: x - summed((x - summed(x.sum(0)) / 16).sum(0)) / 16,
    lambda dy, x: %s * dy,
)"""


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "conforms"), pytest.param(1.01, "differs", marks=SLOW)]
)
def test_a_function_that_communicates_is_judged_and_never_run_again(audit, script, factor, verdict):
    result = audit("--in-place", script(COMMUNICATING % (GATHERS % factor)), ranks=2)
    assert result["verdict"] == verdict, result
    assert result["output"].count("all-reduce") == 2 * 3


@SLOW
@pytest.mark.parametrize(
    ("factor", "compares", "verdict"),
    [(1, False, "inconclusive"), (1, True, "conforms"), (1.01, True, "differs")],
)
def test_only_a_trusted_run_vouches_for_chained_collectives(
    audit, script, tmp_path, factor, compares, verdict
):
    trusted = script(COMMUNICATING % (CHAINED % 1)).rename(tmp_path / "trusted.py")
    options = ["--against", trusted] if compares else []
    result = audit("--in-place", *options, script(COMMUNICATING % (CHAINED % factor)), ranks=2)
    assert result["verdict"] == verdict, result


@SLOW
def test_a_shard_that_is_only_guessed_fails_nothing(audit, script):
    """The ranks hold the columns in reverse order, and share no value with the trusted run."""
    code = dedent("""
        import os, torch.distributed as dist
        if "RANK" in os.environ and os.environ["WORLD_SIZE"] == "2":
            dist.init_process_group("gloo")
            model[2].weight = nn.Parameter(torch.randn(2, 16))
            model[2].bias.requires_grad_(False).zero_()
            def summed(x):
                dist.all_reduce(x := x.clone())
                return x
            enter = custom(torch.clone, lambda dy, x: summed(dy))
            leave = custom(summed, lambda dy, x: dy)
            part = lambda h: enter(h).chunk(2, 1)[1 - dist.get_rank()]
            model[2].forward = lambda h: leave(part(h) @ model[2].weight.T)
        else:
            model[2].bias.requires_grad_(False).zero_()
        torch.manual_seed(1)
        optimizer.param_groups[0]["params"] = list(model.parameters())
        train()
    """)
    result = audit("--in-place", "--against", path := script(code), path, ranks=2)
    assert (result["verdict"], "only a guess" in result["doubt"]) == ("inconclusive", True), result
