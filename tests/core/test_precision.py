"""On a CPU, the precision `auto` follows from what the CPU is."""

from pathlib import Path

import pytest
import torch

from uwfmil.core import machine
from uwfmil.pretrain.ranks import pretraining_precision

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("vendor", "features", "limit", "expected"),
    [
        ("AuthenticAMD", [], "DEFAULT", "fp32"),  # Zen 3
        ("AuthenticAMD", ["bf16"], "DEFAULT", "bf16"),  # Zen 4
        ("AuthenticAMD", ["bf16"], "AVX2", "fp32"),
        ("GenuineIntel", ["bf16"], "DEFAULT", "fp32"),  # Cooper Lake
        ("GenuineIntel", ["bf16", "amx", "amx allowed"], "DEFAULT", "bf16"),  # Sapphire Rapids
        ("GenuineIntel", ["bf16", "amx"], "DEFAULT", "fp32"),  # the same under an old kernel
    ],
)
def test_auto_follows_the_cpu(monkeypatch, vendor, features, limit, expected):
    Path("cpuinfo").write_text(f"vendor_id\t: {vendor}\n")
    monkeypatch.setattr(machine, "CPU_INFO", Path("cpuinfo"))
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", limit)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "bf16" in features)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx" in features)
    monkeypatch.setattr(torch.cpu, "_init_amx", lambda: "amx allowed" in features)
    assert machine.resolve_precision("auto", CPU) == expected
    assert pretraining_precision("auto", CPU) == expected
    assert machine.resolve_precision("fp32", CPU) == pretraining_precision("fp32", CPU) == "fp32"
