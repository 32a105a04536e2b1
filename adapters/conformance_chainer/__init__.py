"""Chainer: a ResNet-50 of its links, define-by-run and under `static_graph`."""

from pathlib import Path

from conformance import Adapter, Target

adapter = Adapter(
    name="chainer",
    targets=(
        Target("dynamic"),
        Target(
            "static",
            static=True,
            known_defect="its batch norm's gradient keeps the first batch's statistics",
        ),
    ),
    module="conformance_chainer._trainer",
    requires="chainer",
    install=(
        "Run `tox -e chainer --notest` in a clone. Chainer needs numpy<2, and setuptools<74 both "
        "to build and to run."
    ),
    divergences=str(Path(__file__).with_name("divergences.toml")),
)
