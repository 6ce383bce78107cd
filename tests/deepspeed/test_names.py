"""What popular scripts import from DeepSpeed, and call on its objects."""

import datetime
import importlib
import importlib.metadata
import importlib.util
import logging
import operator
import sys
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DeepSpeedPlugin

import offload_core.deepspeed as deepspeed
from offload_core import ConfigError, UnsupportedError
from offload_core._run import current
from offload_core.deepspeed import utils
from tests.core.support import MIB, assert_same, is_paged, plain
from tests.deepspeed.support import (
    SAMPLE,
    SGD,
    loss_of,
    new_model,
    start,
    train,
    train_plainly,
    weights,
    zero,
)
from tests.run.server import offloaded
from tests.run.support import RUN, python

IMPORTS = {
    "": "__version__ logger DeepSpeedEngine",
    ".checkpoint.utils": "clone_tensors_for_torch_save",
    ".launcher.runner": "DEEPSPEED_ENVIRONMENT_NAME",
    ".ops.aio": "AsyncIOBuilder",
    ".ops.op_builder": "CPUAdamBuilder",
    ".runtime.engine": "DeepSpeedEngine",
    ".runtime.zero": "GatheredParameters Init",
    ".runtime.zero.partition_parameters": "ZeroParamStatus",
    ".utils": "logger",
    ".utils.logging": "logger log_dist",
    ".utils.zero_to_fp32": "get_fp32_state_dict_from_zero_checkpoint",
}


def import_by_both_names():
    assert importlib.util.find_spec("deepspeed") and not importlib.util.find_spec("deepspeed.pipe")
    assert importlib.metadata.version("deepspeed") == deepspeed.__version__
    for module, names in IMPORTS.items():
        theirs, ours = (importlib.import_module(f"{top}deepspeed{module}") for top in ("", "offload_core."))
        assert theirs is ours and operator.attrgetter(*names.split())(theirs)


def test_deepspeed_is_the_layer_only_under_offload_run():
    offloaded(import_by_both_names)
    assert "deepspeed" not in sys.modules and not importlib.util.find_spec("deepspeed")


def options_of_a_script(*words):
    sys.argv = ["train.py", *words]
    return current.run.placement().options()


def test_the_command_line_beats_the_config():
    (options,), _ = offloaded(options_of_a_script, f"--deepspeed={SAMPLE}", options={"host_memory": MIB})
    assert (options["host_memory"], options["nvme_path"]) == (MIB, [str(Path("swap").absolute())])


def without_a_function_to_hook():
    del transformers.PreTrainedModel._from_config
    with pytest.raises(UnsupportedError, match=r"version of transformers.*_from_config.*Upgrade"):
        Accelerator(deepspeed_plugin=DeepSpeedPlugin())


def test_a_version_of_a_library_that_cannot_be_fitted_is_named():
    offloaded(without_a_function_to_hook)


@pytest.mark.parametrize(("words", "expected"), [(["--deepspeed"], "3"), ([], "-1")])
def test_local_rank_comes_as_from_deepspeeds_launcher(words, expected):
    Path("train.py").write_text(
        "import argparse\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--local_rank', type=int, default=-1)\n"
        "print(parser.parse_known_args()[0].local_rank)"
    )
    assert python(*RUN, "train.py", *words, LOCAL_RANK="3").stdout.strip() == expected


def test_without_offload_run_the_error_names_it():
    for attempt in (
        lambda: transformers.TrainingArguments("out", deepspeed=str(SAMPLE)),
        lambda: transformers.integrations.HfDeepSpeedConfig(str(SAMPLE)),
        DeepSpeedPlugin,
    ):
        with pytest.raises(ConfigError, match=r"is not installed.*`offload run SCRIPT"):
            attempt()


def test_an_installed_deepspeed_is_refused_only_paged_models(monkeypatch, request):
    Path("deepspeed/runtime").mkdir(parents=True)
    Path("deepspeed/__init__.py").write_text("from .runtime import zero\ninitialize = dict")
    Path("deepspeed/runtime/zero.py").write_text("class Init:\n    def __init__(self):\n        pass")
    monkeypatch.syspath_prepend(Path.cwd())
    names = "deepspeed", "deepspeed.runtime", "deepspeed.runtime.zero"
    request.addfinalizer(lambda: [sys.modules.pop(name) for name in names])
    theirs = importlib.import_module("deepspeed")
    model = new_model()
    assert theirs.initialize(model=model) == {"model": model}
    with pytest.raises(ConfigError, match="offload run"):
        theirs.initialize(model=(engine := start(model)).module)
    assert theirs.zero.Init()
    with engine.offload_engine.init(), pytest.raises(ConfigError, match="offload run"):
        theirs.zero.Init()


def test_zero3_attributes_do_not_keep_a_saved_weight_from_loading():
    weight, status = start().module[0].weight, deepspeed.zero.ZeroParamStatus
    with deepspeed.zero.GatheredParameters(weight):
        assert weight.ds_status is status.AVAILABLE
    assert (weight.ds_status, weight.ds_shape) == (status.NOT_AVAILABLE, weight.shape)
    torch.save(weight, "weight.pt")
    assert_same(torch.load("weight.pt", weights_only=True), weight)
    assert not hasattr(start(zero_optimization=zero(2)).module[0].weight, "ds_id")


def test_leaf_modules():
    model = torch.nn.ModuleDict({"a": new_model(), "b": new_model()})
    assert (
        utils.set_z3_leaf_modules(model, ["Tanh"])
        == utils.get_z3_leaf_modules(model)
        == [model.a[1], model.b[1]]
    )
    assert utils.unset_z3_leaf_modules(model, [torch.nn.Tanh]) and not utils.z3_leaf_module(model.a[1])
    assert utils.set_z3_leaf_modules_by_name(model, ["a", "c"], raise_if_not_found=False) == (
        [model.a],
        ["c"],
    )
    assert utils.set_z3_leaf_modules_by_suffix(model, [".2"]) == ([model.a[2], model.b[2]], [])
    with pytest.raises(ValueError, match="raise_if_not_found"):
        utils.set_z3_leaf_modules(model, ["Expert"])


def test_a_frozen_weight_has_no_fp32_value():
    weight = start().module[0].weight.requires_grad_(False)
    assert utils.safe_get_full_fp32_param(weight) is None and utils.safe_get_local_fp32_param(weight) is None


def test_the_batch_size_changes_between_updates():
    engine, model = start(optimizer=SGD), new_model()
    train(engine, [0])
    engine.set_train_batch_size(12)
    for number in range(1, 4):
        engine.backward(loss_of(engine, number))
        engine.allreduce_gradients()
        engine.step()
    train_plainly(model, torch.optim.SGD(model.parameters(), **SGD["params"]), [[0], [1, 2, 3]])
    assert_same(weights(engine), weights(model), 1e-6)
    with pytest.raises(ConfigError, match="multiple of 4"):
        engine.set_train_batch_size(6)


def test_the_inner_optimizer_is_the_same_and_the_last():
    engine = start()
    train(engine, [0])
    inner = engine.optimizer.optimizer
    inner.param_groups[0]["lr"] = 0.5
    assert engine.get_lr() == [0.5] and inner.state is engine.optimizer.state
    assert isinstance(inner, deepspeed.ops.adam.FusedAdam) and not hasattr(inner, "optimizer")


def test_a_clone_for_saving_stays_paged_and_keeps_its_values():
    engine = start()
    before, clone = (
        plain(state := engine.module.state_dict()),
        deepspeed.checkpoint.utils.clone_tensors_for_torch_save,
    )
    copy = clone(state)
    train(engine, [0])
    assert is_paged(copy["0.weight"])
    assert_same(copy, before)


def test_odds_and_ends(caplog):
    assert torch.bfloat16 in deepspeed.get_accelerator().supported_dtypes()
    builder = deepspeed.ops.op_builder.CPUAdamBuilder()
    assert builder.is_compatible() and builder.load() is None
    for ranks in [1], [0]:
        utils.log_dist("hello", ranks, logging.WARNING)
    assert caplog.messages == ["[Rank 0] hello"]


def test_the_timeout_variable(monkeypatch):
    timeouts = []
    monkeypatch.setattr(torch.distributed, "init_process_group", lambda *args: timeouts.append(args[2]))
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "90")
    deepspeed.init_distributed(rank=0, world_size=2)
    assert timeouts == [datetime.timedelta(minutes=90)]
    monkeypatch.setenv("DEEPSPEED_TIMEOUT", "1h")
    with pytest.raises(ConfigError, match="minutes"):
        deepspeed.init_distributed(rank=0, world_size=2)
