import argparse
import math
import pickle
import re
from pathlib import Path

import pytest
import torch

from mfu_meter import Meter, attach
from mfu_meter.base.quantities import parse_amount, parse_bandwidth, parse_fraction, parse_price
from mfu_meter.cli.arguments import add_meter_flags, meter_flags
from mfu_meter.huggingface import MFUTrainerCallback
from mfu_meter.lightning import MFUCallback
from mfu_meter.options import FLAGS, Keywords, Options, read_options
from tests.support.lin import layer
from tests.support.programs import ROOT

WAYS_IN = [Meter, MFUCallback, MFUTrainerCallback, lambda **options: attach(layer(), **options)]


@pytest.mark.parametrize("way_in", WAYS_IN)
def test_a_peak_in_teraflops_is_refused_with_the_fix(way_in):
    with pytest.raises(ValueError, match="peak_flops=989 looks like TFLOP/s; write 989e12"):
        way_in(peak_flops=989)


@pytest.mark.parametrize(
    ("name", "wrong", "fix"),
    [
        ("port", 70000, "0 for any free port"),
        ("port", True, "whole number"),
        ("host", "localhost:9000", "without a port"),
        ("precision", "bf17", "use one of"),
        ("peak_flops", float("nan"), "finite"),
        ("peak_flops", {"bf16": 989}, "989e12"),
        ("flops_per_step", -1, "above zero"),
        ("batch_replicas", 0, "ranks that share one batch"),
        ("sequence_shards", 0.5, "a slice of the same sequences"),
        ("total_steps", 2.5, "optimizer steps of the whole run"),
        ("hang_seconds", "soon", "auto or off"),
        ("hang_seconds", -5, "auto or off"),
        ("exit_wait_seconds", -1, "0 for no wait"),
        ("exit_wait_seconds", True, "write 35"),
        ("exit_wait_seconds", float("inf"), "from 0 to 300 s"),
        ("exit_wait_seconds", "500ms", "from 0 to 300 s"),
        ("exit_wait_seconds", "6 min", "from 0 to 300 s"),
        ("attention", "sparse", "'masked', 'full' or 'causal'"),
        ("labels", {"rank": "1"}, "my_rank"),
        ("labels", {"my-team": "x"}, "letters, digits"),
        ("price_per_hour", "cheap", "2.69"),
        ("run", " ", "some text"),
        ("run_dir", "s3://bucket/run", "local or mounted"),
        ("registry", "default", "CollectorRegistry"),
        ("summary", "maybe", "True or False"),
        ("memory_bandwidth", 3.35, "write '3.35 TB/s'"),
        ("memory_bandwidth", 3350, "write '3350 GB/s'"),
        ("memory_bandwidth", 0, "above zero"),
        ("memory_bandwidth", True, "such as 3.35e12"),
        ("no_grad", True, "'work' for rollouts and inference"),
        ("explain", "layers", "'modules', 'profile' and 'off'"),
    ],
)
def test_a_wrong_value_is_named_with_its_fix(name, wrong, fix):
    with pytest.raises(ValueError, match=re.escape(f"{name}={wrong!r}") + ".*" + re.escape(fix)):
        Meter(**{name: wrong})


def test_a_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("MFU_METER_PORT", "http")
    with pytest.raises(ValueError, match="MFU_METER_PORT='http'"):
        MFUCallback()


def test_a_misspelt_option_gets_a_suggestion(monkeypatch, warnings):
    with pytest.raises(TypeError, match="did you mean peak_flops"):
        Meter(peak_flop=1e12)
    monkeypatch.setenv("MFU_METER_PEAKFLOPS", "1e12")
    read_options({})
    assert "MFU_METER_PEAK_FLOPS" in warnings()[0]


def test_a_wrong_push_url_is_not_repeated():
    with pytest.raises(ValueError, match="push_url is not") as caught:
        Meter(push_url="ftp://me:hunter2@gateway")
    assert "hunter2" not in str(caught.value)


def test_discovery_needs_a_port():
    with pytest.raises(ValueError, match="port=0"):
        Meter(discovery_dir="targets", port=None)


def test_swapped_arguments_are_named():
    model = layer()
    with pytest.raises(TypeError, match=r"model is a SGD; pass a torch\.nn\.Module"):
        attach(torch.optim.SGD(model.parameters()), model)
    with pytest.raises(TypeError, match="optimizer is a Linear"):
        attach(model, model)


def test_variables_are_read_and_arguments_win(monkeypatch):
    for name, text in {
        "RUN": "from the environment",
        "PEAK_FLOPS": "bf16=989 TFLOPS, fp32=67e12",
        "LABELS": "team=nlp,note=a=b",
        "PRECISION": "bf16-mixed",
        "PRICE_PER_HOUR": "$2.69",
        "RUN_DIR": "out",
    }.items():
        monkeypatch.setenv(f"MFU_METER_{name}", text)
    options = read_options({"run": "argument"})
    assert (options.run, options.precision, options.price_per_hour) == ("argument", "bf16", 2.69)
    assert options.peak_flops == {"bf16": 989e12, "fp32": 67e12}
    assert (options.labels, options.run_dir) == ({"team": "nlp", "note": "a=b"}, Path.cwd() / "out")
    assert pickle.loads(pickle.dumps(options)) == options


def test_the_environment_can_always_switch_the_meter_off(monkeypatch):
    monkeypatch.setenv("MFU_METER_ENABLED", "0")
    assert not read_options({"enabled": True, "port": "nonsense"}).enabled


def test_the_defaults_serve_on_loopback(monkeypatch):
    monkeypatch.delenv("MFU_METER_PORT")
    options = read_options({})
    assert (options.host, options.port) == ("127.0.0.1", 19400)


def test_every_option_is_typed_and_documented():
    names = set(vars(Options()))
    assert set(Keywords.__annotations__) == names
    assert {name for name in names if f"`{name}`" in (ROOT / "docs/options.md").read_text()} == names


@pytest.mark.parametrize(
    ("parse", "text", "number"),
    [
        (parse_amount, "7B", 7e9),
        (parse_amount, "1.5T", 1.5e12),
        (parse_amount, "989 TFLOPS", 989e12),
        (parse_amount, "2 PFLOP/s", 2e15),
        (parse_amount, "3.6e20", 3.6e20),
        (parse_amount, "1,024", 1024),
        (parse_fraction, "40%", 0.4),
        (parse_fraction, "0.4", 0.4),
        (parse_price, "$2.69", 2.69),
        (parse_amount, "1,000,000", 1e6),
        (parse_amount, "1.000.000", 1e6),
        (parse_amount, "1 000\u202f000", 1e6),
        (parse_amount, "1'000'000", 1e6),
        (parse_amount, "1_000_000", 1e6),
        (parse_amount, "1,979 TFLOPS", 1979e12),
        (parse_amount, "1,979e12", 1979e12),
        (parse_amount, "1,978.9 TFLOPS", 1978.9e12),
        (parse_amount, "1.978,9 TFLOPS", 1978.9e12),
        (parse_amount, "1978,900 TFLOPS", 1978.9e12),
        (parse_amount, "0,989 PFLOPS", 0.989e15),
        (parse_amount, "9,89E+14", 989e12),
        (parse_amount, "1,5T", 1.5e12),
        (parse_amount, ".5k", 500),
        (parse_amount, "5.e3", 5000),
        (parse_amount, "2 EFLOP", 2e18),
        (parse_bandwidth, 3.35e12, 3.35e12),
        (parse_bandwidth, "3.35e12", 3.35e12),
        (parse_bandwidth, "3.35e12 B/s", 3.35e12),
        (parse_bandwidth, "3.35 TB/s", 3.35e12),
        (parse_bandwidth, "3,35 TB/s", 3.35e12),
        (parse_bandwidth, "3.35T", 3.35e12),
        (parse_bandwidth, "3.35 TBps", 3.35e12),
        (parse_bandwidth, "3,350 GB/s", 3.35e12),
        (parse_bandwidth, "3 350 gb / sec", 3.35e12),
        (parse_bandwidth, "2039GB/s", 2039e9),
        (parse_bandwidth, "900 Gbytes per second", 900e9),
        (parse_bandwidth, "100 GiB/s", 100 * 2**30),
        (parse_fraction, "0,400", 0.4),
        (parse_fraction, "37,125 %", 0.37125),
        (parse_price, "0,350", 0.35),
        (parse_price, "00,350", 0.35),
        (parse_price, "2,69 €/h", 2.69),
        (parse_price, "2,6900", 2.69),
        (parse_price, "1.500", 1.5),
        (parse_price, "1,500.00", 1500),
        (parse_price, "1.500,00", 1500),
    ],
)
def test_numbers_as_people_type_them(parse, text, number):
    assert parse(text) == pytest.approx(number)


@pytest.mark.parametrize(
    ("name", "text", "fix"),
    [
        ("price_per_hour", "1,500", "write 1.500 or 1500"),
        ("price_per_hour", "$12,345", "write $12.345 or $12345"),
        ("price_per_hour", "2,69,0", "neither thousands nor decimals"),
        ("peak_flops", "1,979 PFLOPS", "write 1.979 PFLOPS or 1979 PFLOPS"),
        ("peak_flops", "989,400 TFLOPS", "write 989.400 TFLOPS or"),
        ("peak_flops", "bf16=989e12,fp8=1,979 PFLOPS", "for fp8, which has a comma"),
        ("peak_flops", '{"bf16": 0,989e15}', "decimal points"),
        ("flops_per_step", "1,234E+09", "write 1.234E+09 or"),
        ("flops_per_step", "0,350,000", "neither thousands nor decimals"),
        ("memory_bandwidth", "3350", "write '3350 GB/s'"),
        ("memory_bandwidth", "3350B", "write '3350 GB/s'"),
        ("memory_bandwidth", "3350 TB/s", "write '3350 GB/s'"),
        ("memory_bandwidth", "3,350 TB/s", "write 3.350 TB/s or"),
        ("memory_bandwidth", "2.039 GB/s", "write '2039 GB/s' or 2.039e+09"),
        ("memory_bandwidth", "800 Gb/s", "write '100 GB/s', or '800 GB/s' if you meant bytes"),
        ("memory_bandwidth", "800 gbps", "in bits"),
        ("memory_bandwidth", "8 TBit/s", "write '1 TB/s'"),
        ("memory_bandwidth", "989 TFLOPS", "'3.35 TB/s'"),
        ("labels", "team=nlp,sft", "no name=value after it"),
        ("labels", "note=first try lr=3", "inside 'first try'"),
        ("labels", "team=nlp stage=sft,owner=me", "both ' ' and ','"),
        ("labels", "team=nlp my-stage=sft", "letters, digits"),
        ("labels", "team:nlp", "team=nlp"),
        ("labels", "=nlp,a=b", "team=nlp"),
        ("host", "none", "set port to none"),
    ],
)
def test_text_with_two_readings_or_none_is_refused_with_the_fix(name, text, fix):
    with pytest.raises(ValueError, match=re.escape(f"{name}={text!r}") + ".*" + re.escape(fix)):
        read_options({name: text})


@pytest.mark.parametrize("separator", [",", ", ", ";", " ; ", " ", "\t", "\r\n"])
def test_pairs_have_any_one_separator(separator):
    def read(name, *pairs):
        return getattr(read_options({name: separator.join(pairs) + separator}), name)

    labels = read("labels", "team=nlp", "stage = sft", 'gpus="0,1"', "note='a b=c'", "empty=", "sum=a=b")
    assert labels == {
        "team": "nlp",
        "stage": "sft",
        "gpus": "0,1",
        "note": "a b=c",
        "empty": "",
        "sum": "a=b",
    }
    peaks = read("peak_flops", "bf16=0,989 PFLOPS", "fp8=1,979 TFLOPS", "32=66,9e12")
    assert peaks == pytest.approx({"bf16": 989e12, "fp8": 1979e12, "fp32": 66.9e12})


@pytest.mark.parametrize("text", ["first try", "it's a;b", "train.py --lr=3e-4", "none", '"a" or "b"'])
@pytest.mark.parametrize(("rest", "others"), [("", {}), (",team=nlp", {"team": "nlp"})])
def test_a_label_may_hold_spaces_and_punctuation(text, rest, others):
    assert read_options({"labels": f"note={text}{rest}"}).labels == {"note": text, **others}


# Each option that text can set, as typed and as meant.
TYPED = {
    "enabled": ("yes", True),
    "run": ("llama 8b", "llama 8b"),
    "port": ("9000", 9000),
    "host": ("localhost", "localhost"),
    "labels": ('{"team": "nlp"}', {"team": "nlp"}),
    "peak_flops": ("2 TFLOPS", 2e12),
    "precision": ("BF16", "bf16"),
    "flops_per_step": ("3e9", 3e9),
    "batch_replicas": ("2", 2),
    "attention": ("causal", "causal"),
    "run_dir": ("/runs/my run", Path("/runs/my run")),
    "push_url": ("127.0.0.1:9091", "http://127.0.0.1:9091"),
    "textfile_dir": ("/textfiles", Path("/textfiles")),
    "discovery_dir": ("/targets", Path("/targets")),
    "price_per_hour": ("2,5", 2.5),
    "summary": ("off", False),
    "strict": ("1", True),
    "memory_bandwidth": ("2039 GB/s", 2039e9),
    "explain": ("Profile", "profile"),
    "no_grad": (" Work", "work"),
    "sequence_shards": ("4", 4),
    "total_steps": ("10k", 10_000),
    "exit_wait_seconds": ("35 s", 35),
    "hang_seconds": ("2 min", 120),
}


@pytest.mark.parametrize("form", ["{}\r", '"{}"', "'{}'", ' "{}" \r'])
def test_every_variable_sheds_what_an_env_file_leaves_on_it(monkeypatch, form):
    for name, (text, _) in TYPED.items():
        monkeypatch.setenv(f"MFU_METER_{name.upper()}", form.format(text))
    assert vars(read_options({})) == {"registry": None, **{name: meant for name, (_, meant) in TYPED.items()}}
    for name in TYPED:
        monkeypatch.setenv(f"MFU_METER_{name.upper()}", form.format(""))
    assert read_options({}) == Options()


@pytest.mark.parametrize("word", ["none", "None\r", "NULL", '"off"', "false"])
@pytest.mark.parametrize("name", ["port", *(name for name in TYPED if getattr(Options, name) is None)])
def test_a_word_for_none_is_none_and_as_an_argument_wins(monkeypatch, name, word):
    monkeypatch.setenv(f"MFU_METER_{name.upper()}", word)
    assert getattr(read_options({}), name) is None
    if name != "run":
        monkeypatch.setenv(f"MFU_METER_{name.upper()}", TYPED[name][0])
        assert getattr(read_options({name: word}), name) is None


@pytest.mark.parametrize(
    ("value", "meant"), [(False, "off"), ("none", "off"), ("0", "off"), (True, "modules")]
)
def test_explain_takes_the_booleans_that_yaml_makes_of_off_and_on(value, meant):
    assert read_options({"explain": value}).explain == meant


@pytest.mark.parametrize(
    ("value", "seconds"), [(0, 0), (None, 0), (False, 0), ("Off", 0), (2.5, 2.5), ("2,5s", 2.5), ("1m", 60)]
)
def test_the_wait_at_exit_as_people_type_it(value, seconds):
    assert read_options({"exit_wait_seconds": value}).exit_wait_seconds == seconds


@pytest.mark.parametrize(
    ("value", "meant"),
    [(None, "auto"), (" Auto", "auto"), ("off", math.inf), (0, math.inf), ("1,5h", 5400), (2.5, 2.5)],
)
def test_the_time_of_a_hang_as_people_type_it(value, meant):
    assert read_options({"hang_seconds": value}).hang_seconds == meant


def test_a_run_or_a_folder_can_still_be_called_none():
    options = read_options({"run": "none", "run_dir": "./none", "textfile_dir": Path("off")})
    assert (options.run, options.run_dir.name, options.textfile_dir.name) == ("none", "none", "off")


def test_each_option_but_three_is_a_flag_that_reads_as_its_variable_does():
    assert vars(Options()).keys() - FLAGS.keys() == {"enabled", "registry", "strict"}
    add_meter_flags(parser := argparse.ArgumentParser())
    arguments = parser.parse_args([f"--{name.replace('_', '-')}={TYPED[name][0]}" for name in FLAGS])
    options = read_options(meter_flags(arguments))
    assert {name: getattr(options, name) for name in FLAGS} == {name: TYPED[name][1] for name in FLAGS}


def test_the_push_url_is_not_in_the_repr():
    assert "hunter2" not in repr(read_options({"push_url": "me:hunter2@127.0.0.1:9091"}))
