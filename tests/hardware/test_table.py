import pytest
import torch
from pytest import approx

from mfu_meter import lookup_peak
from mfu_meter.hardware.table import PRECISIONS, cards, find_card, one_card


@pytest.mark.parametrize(
    ("name", "teraflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989.4),
        ("H100 SXM", 989.4),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H100 NVL", 835.5),
        ("NVIDIA H200", 989.4),
        ("NVIDIA L40S", 362),
        ("NVIDIA GeForce RTX 4090", 165.2),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA A10", 125),
        ("NVIDIA L4", 121),
        ("NVIDIA H20", 148),
        ("NVIDIA B200", 2250),  # dense: articles quote twice this
    ],
)
def test_bf16_peaks_are_the_datasheets_dense_figures(name, teraflops):
    assert lookup_peak(name, "bf16") == approx(teraflops * 1e12, rel=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "Acme X1",
        "",
        "NVIDIA T400",
        "NVIDIA RTX A1000",
        "NVIDIA A10-4Q",
        "NVIDIA GeForce RTX 4090 Max-Q",
        "H100",
        "NVIDIA GeForce RTX 3070 Ti Laptop GPU",
        "NVIDIA GeForce RTX 4060 Laptop GPU",
        "NVIDIA GeForce RTX 5070 Ti Laptop GPU",
        "NVIDIA GeForce RTX 5090 D",
        "NVIDIA RTX A2000 8GB Laptop GPU",
        "NVIDIA RTX A4500 Embedded GPU",
        "NVIDIA RTX 2000E Ada Generation",
        "NVIDIA RTX 4000 SFF Ada Generation",
        "NVIDIA RTX 5000 Ada Generation Laptop GPU",
        "NVIDIA RTX5000-Ada-16Q",
        "NVIDIA RTX PRO 4000 Blackwell SFF Edition",
        "NVIDIA RTX PRO 5000 Blackwell Generation Laptop GPU",
        "NVIDIA A2-4Q",
        "AMD Radeon RX 7900 XT",
        "Quadro RTX 5000",  # also the name of a laptop part with as many SMs and a lower clock
        "Quadro RTX 6000",  # 130.5 TFLOP/s with a fan, and 119.4 without
    ],
)
def test_a_near_miss_is_another_part(name):
    assert lookup_peak(name, "fp16") is None


@pytest.mark.parametrize("spelling", ["BF16", "bfloat16", "bf16-mixed", "torch.bfloat16", torch.bfloat16])
def test_ordinary_spellings_of_a_precision(spelling):
    assert lookup_peak("nvidia h200", spelling) == 989.4e12


def test_a_precision_that_the_card_lacks_is_unknown():
    assert (lookup_peak("Tesla T4", "bf16"), lookup_peak("Tesla T4", "fp16")) == (None, 65e12)


def test_a_word_that_is_no_precision_is_an_error():
    with pytest.raises(ValueError, match=r"bf17.*use one of"):
        lookup_peak("NVIDIA H200", "bf17")


def test_a_mig_slice_gets_its_share_of_sms():
    name = "NVIDIA A100-SXM4-80GB MIG 1g.10gb"
    assert lookup_peak(name, "bf16", sm_count=14) == approx(312e12 * 14 / 108)
    assert lookup_peak(name, "bf16") is None


@pytest.mark.parametrize(
    ("name", "sm_count", "teraflops"),
    [
        ("NVIDIA H100", 132, 989.4),
        ("NVIDIA H100", 114, 756),
        ("NVIDIA H100", None, None),
        ("NVIDIA H100", 120, None),  # no card in the table
        ("NVIDIA H100 MIG 1g.12gb", 16, None),
        ("NVIDIA A100-PG509-200", 108, 312),
        ("NVIDIA A100-PG509-200", None, 312),
        ("NVIDIA PG509-210", 108, 312),
        ("NVIDIA H800 NVL", 132, 835.5),
        # A vGPU with all of a card's memory has the card to itself, and one on a MIG slice has that slice.
        ("GRID A100D-80C", 108, 312),
        ("GRID A100-40C", None, 312),
        ("NVIDIA H100XM-80C", 132, 989.4),
        ("NVIDIA H100-80C", 114, 756),
        ("NVIDIA A10-24Q", 72, 125),
        ("NVIDIA RTX6000-Ada-48Q", 142, 364.2),
        ("GRID A100D-3-40C", 42, 312 * 42 / 108),
        ("GRID A100DX-1-10CME MIG 1g.10gb", 14, 312 * 14 / 108),
        ("GRID A100D-3-40C", None, None),
        ("GRID A100D-40C", 108, None),  # it sees every SM, and takes turns on them
        ("NVIDIA A10-12Q", 72, None),
    ],
)
def test_vague_names_and_virtual_gpus(name, sm_count, teraflops):
    assert lookup_peak(name, sm_count=sm_count) == (teraflops and approx(teraflops * 1e12))


def test_every_row_has_a_source_and_is_found_by_each_name_that_torch_reports():
    assert len(cards()) > 50
    for card in cards():
        assert card.sources
        for name in card.reported_names:
            found = {
                precision: lookup_peak(name, precision, sm_count=card.sm_count) for precision in card.peaks
            }
            assert found == card.peaks, name


# Dense FLOPs per clock per SM, with fp32 accumulation, which GeForce runs at half rate.
PASCAL = {"fp64": 8, "fp32": 256, "int8": 1024}
TURING = {"fp64": 4, "fp32": 128, "fp16": 1024, "int8": 2048}
AMPERE = {"fp64": 4, "fp32": 256, "tf32": 512, "bf16": 1024, "fp16": 1024, "int8": 2048}
ADA = {**AMPERE, "fp8": 2048}
BLACKWELL = {**ADA, "fp4": 4096}
GEFORCE_30 = {**AMPERE, "tf32": 256, "bf16": 512, "fp16": 512}
GEFORCE_40 = {**GEFORCE_30, "fp8": 1024}
GEFORCE_50 = {**GEFORCE_40, "fp4": 4096}
# The same per compute unit.
CDNA_1 = {"fp64": 64, "fp32": 256, "bf16": 512, "fp16": 1024}
RDNA_3 = {"fp32": 256, "bf16": 512, "fp16": 512, "int8": 512}
RDNA_4 = {"fp32": 256, "bf16": 1024, "fp16": 1024, "int8": 2048}


@pytest.mark.parametrize(
    ("name", "units", "megahertz", "rates"),
    [
        ("Tesla P40", 30, 1531, PASCAL),
        ("NVIDIA T4G", 40, 1590, TURING),
        ("TITAN RTX", 72, 1770, TURING),
        ("NVIDIA A2", 10, 1770, AMPERE),
        ("NVIDIA RTX A2000", 26, 1200, AMPERE),
        ("NVIDIA RTX A2000 12GB", 26, 1200, AMPERE),
        ("NVIDIA RTX A4500", 56, 1650, AMPERE),
        ("NVIDIA RTX A6000", 84, 1800, AMPERE),
        ("NVIDIA RTX 2000 Ada Generation", 22, 2130, ADA),
        ("NVIDIA RTX 4000 Ada Generation", 48, 2175, ADA),
        ("NVIDIA RTX 4500 Ada Generation", 60, 2580, ADA),
        ("NVIDIA RTX 5000 Ada Generation", 100, 2550, ADA),
        ("NVIDIA RTX 5880 Ada Generation", 110, 2460, ADA),
        ("NVIDIA RTX PRO 2000 Blackwell", 34, 1957, BLACKWELL),
        ("NVIDIA RTX PRO 4000 Blackwell", 70, 2055, BLACKWELL),
        ("NVIDIA RTX PRO 4500 Blackwell", 82, 2407, BLACKWELL),
        ("NVIDIA RTX PRO 5000 Blackwell", 110, 2290, BLACKWELL),
        ("NVIDIA RTX PRO 5000 72GB Blackwell", 110, 2290, BLACKWELL),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", 188, 2617, BLACKWELL),
        ("GeForce RTX 3060 Ti", 38, 1665, GEFORCE_30),  # older drivers leave out "NVIDIA"
        ("NVIDIA GeForce RTX 3070", 46, 1725, GEFORCE_30),
        ("NVIDIA GeForce RTX 3070 Ti", 48, 1770, GEFORCE_30),
        ("NVIDIA GeForce RTX 3080 Ti", 80, 1665, GEFORCE_30),
        ("NVIDIA GeForce RTX 3090 Ti", 84, 1860, GEFORCE_30),
        ("NVIDIA GeForce RTX 4060", 24, 2460, GEFORCE_40),
        ("NVIDIA GeForce RTX 4060 Ti", 34, 2535, GEFORCE_40),
        ("NVIDIA GeForce RTX 4070 SUPER", 56, 2475, GEFORCE_40),
        ("NVIDIA GeForce RTX 4070 Ti", 60, 2610, GEFORCE_40),
        ("NVIDIA GeForce RTX 4070 Ti SUPER", 66, 2610, GEFORCE_40),
        ("NVIDIA GeForce RTX 4080 SUPER", 80, 2550, GEFORCE_40),
        ("NVIDIA GeForce RTX 4090 D", 114, 2520, GEFORCE_40),
        ("NVIDIA GeForce RTX 4090", 128, 2520, GEFORCE_40),
        ("NVIDIA GeForce RTX 5060", 30, 2497, GEFORCE_50),
        ("NVIDIA GeForce RTX 5060 Ti", 36, 2572, GEFORCE_50),
        ("NVIDIA GeForce RTX 5070", 48, 2512, GEFORCE_50),
        ("NVIDIA GeForce RTX 5070 Ti", 70, 2452, GEFORCE_50),
        ("NVIDIA GeForce RTX 5090", 170, 2407, GEFORCE_50),
        ("AMD Instinct MI100", 120, 1502, CDNA_1),
        ("Radeon RX 7900 XTX", 96, 2498, RDNA_3),
        ("AMD Radeon PRO W7900", 96, 2495, RDNA_3),
        ("AMD Radeon AI PRO R9700", 64, 2920, RDNA_4),
    ],
)
def test_a_peak_is_units_times_flops_per_clock_times_the_boost_clock(name, units, megahertz, rates):
    reported = units // 2 if "Radeon" in name else units  # torch counts RDNA's compute units in pairs
    for precision in PRECISIONS:
        expected = None
        if precision in rates:
            rounding = 0.005e12 if precision == "fp64" else 0.05e12
            expected = approx(units * rates[precision] * megahertz * 1e6, rel=4e-3, abs=rounding)
        assert lookup_peak(name, precision) == expected, precision
        assert lookup_peak(name, precision, sm_count=reported) == expected, precision


@pytest.mark.parametrize(
    ("name", "precision", "teraflops"),
    [
        ("Tesla P4", "fp32", 5.5),
        ("NVIDIA TITAN RTX", "fp16", 130.5),
        ("NVIDIA GeForce RTX 3070", "fp16", 40.6),
        # NVIDIA gives the rest with sparsity.
        ("NVIDIA RTX A2000", "fp16", 63.9 / 2),
        ("NVIDIA RTX A4500", "fp16", 189.2 / 2),
        ("NVIDIA RTX 2000 Ada Generation", "fp8", 191.9 / 2),
        ("NVIDIA RTX 4000 Ada Generation", "fp8", 427.6 / 2),
        ("NVIDIA RTX 4500 Ada Generation", "fp8", 634 / 2),
        ("NVIDIA RTX 5000 Ada Generation", "fp8", 1044.4 / 2),
        ("NVIDIA RTX 5880 Ada Generation", "fp8", 1108.4 / 2),
        ("NVIDIA RTX PRO 2000 Blackwell", "fp4", 545 / 2),
        ("NVIDIA RTX PRO 4000 Blackwell", "fp4", 1178 / 2),
        ("NVIDIA RTX PRO 4500 Blackwell", "fp4", 1617 / 2),
        ("NVIDIA RTX PRO 5000 Blackwell", "fp4", 2064 / 2),
    ],
)
def test_smaller_cards_agree_with_nvidias_own_figures(name, precision, teraflops):
    assert lookup_peak(name, precision) == approx(teraflops * 1e12, rel=2e-3)


def test_the_two_rtx_3080s_share_a_name_and_are_told_apart_by_their_sms():
    name = "NVIDIA GeForce RTX 3080"
    assert lookup_peak(name) == approx(68 * 512 * 1710e6, rel=1e-3)
    assert lookup_peak(name, sm_count=70) == approx(70 * 512 * 1710e6, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "bytes_per_second"),
    [
        ("NVIDIA GeForce RTX 4060 Ti", 128 / 8 * 18e9),  # with 8 GB or 16
        ("NVIDIA RTX A2000 12GB", 192 / 8 * 12e9),
        ("NVIDIA RTX PRO 5000 72GB Blackwell", 384 / 8 * 28e9),
        ("NVIDIA GeForce RTX 3060 Ti", None),  # GDDR6 or GDDR6X
    ],
)
def test_a_card_with_two_memories_has_a_bandwidth_only_if_they_agree(name, bytes_per_second):
    assert find_card(name).memory_bytes_per_second == bytes_per_second


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("4070", "GeForce RTX 4070"),
        ("RTX 4070", "GeForce RTX 4070"),
        ("4070 ti", "GeForce RTX 4070 Ti"),
        ("RTX4070Ti", "GeForce RTX 4070 Ti"),
        ("4070 super", "GeForce RTX 4070 SUPER"),
        ("4070 Ti Super", "GeForce RTX 4070 Ti SUPER"),
        ("3080", "GeForce RTX 3080 10GB"),
        ("4090", "GeForce RTX 4090"),
        ("4090D", "GeForce RTX 4090 D"),
        ("4090 laptop", "GeForce RTX 4090 Laptop (at 140 W)"),
        ("5060", "GeForce RTX 5060"),
        ("4000 Ada", "RTX 4000 Ada"),
        ("PRO 5000", "RTX PRO 5000 Blackwell"),
    ],
)
def test_a_typed_number_means_the_plain_card_and_a_suffix_its_variant(typed, name):
    assert one_card(typed).name == name


def test_a_typed_number_that_two_generations_share_offers_both():
    with pytest.raises(ValueError, match="any of: RTX 4000 Ada, RTX PRO 4000 Blackwell"):
        one_card("RTX 4000")
