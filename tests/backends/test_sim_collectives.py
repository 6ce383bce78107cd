"""sim's process group as a judge: right programs get right numbers, and what NCCL would hang on is an error."""

import copy
import datetime
import gc
import os
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

from accelerators import resolve_accelerator
from tests.ranks.launch import _processes

pytestmark = pytest.mark.filterwarnings("ignore:barrier..", "ignore:No device id", "ignore:.*is deprecated")


def ranks(count, backend="sim"):
    """Runs the test's body, which takes the accelerator and its rank, in that many processes."""

    def decorate(body):
        def test(tmp_path):
            job = (body.__name__, count, backend, tmp_path)
            processes = [_processes.Process(target=_run, args=(rank, *job)) for rank in range(count)]
            try:
                for process in processes:
                    process.start()
                for process in processes:
                    process.join(60)
                codes = [process.exitcode for process in processes]
            finally:
                for process in processes:
                    process.kill()
            assert codes == [0] * count, "\n".join(path.read_text() for path in tmp_path.glob("*.error"))

        test.body = body
        return test

    return decorate


def _run(rank, name, count, backend, folder):
    try:
        os.chdir(folder)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.manual_seed(0)
        sim = resolve_accelerator("sim")
        bound = {"device_id": sim.device} if backend == "sim" else {}
        dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=count, **bound)
        globals()[name].body(sim, rank)
        sim.synchronize()
    except BaseException:
        (folder / f"{rank}.error").write_text(f"Rank {rank}: {traceback.format_exc()}")
        os._exit(1)
    os._exit(0)


@pytest.fixture
def alone(sim):
    dist.init_process_group("sim", store=dist.HashStore(), rank=0, world_size=1)
    yield sim
    dist.destroy_process_group()


def ones(*shape, **options):
    return torch.ones(shape, device="sim", **options)


def same(got, want):
    torch.testing.assert_close(got, want, check_device=False, rtol=1e-6, atol=1e-6)


@ranks(3)
def test_every_collective_computes_what_one_process_does(sim, rank):
    everyone = torch.randn(3, 6, 2)
    mine = everyone[rank].to("sim")
    reductions = {
        "SUM": torch.sum,
        "AVG": torch.mean,
        "PRODUCT": torch.prod,
        "MIN": torch.amin,
        "MAX": torch.amax,
    }
    for name, reduce in reductions.items():
        op, want = getattr(ReduceOp, name), reduce(everyone, 0)
        dist.all_reduce(got := mine.clone(), op)
        same(got, want)
        dist.reduce(got := mine.clone(), 1, op)
        same(got, want if rank == 1 else mine)
        dist.reduce_scatter_tensor(got := ones(2, 2), mine, op)
        same(got, want.chunk(3)[rank])
        dist.reduce_scatter(got := ones(2, 2), list(mine.chunk(3)), op)
        same(got, want.chunk(3)[rank])
    for dtype in (torch.bool, torch.uint8, torch.int64, torch.bfloat16):
        dist.all_reduce(got := torch.tensor(rank).to("sim", dtype))
        same(got, torch.tensor(3).to(dtype))
    dist.all_reduce(ones(0))

    dist.broadcast(got := mine.clone(), 2)
    same(got, everyone[2])
    dist.all_gather_into_tensor(got := ones(3, 6, 2), mine)
    same(got, everyone)
    dist.all_gather(list((got := ones(6, 2, 3)).unbind(2)), mine)
    same(got, everyone.permute(1, 2, 0))
    dist.all_gather(uneven := [ones(n, 2) for n in range(3)], mine[:rank])
    same(uneven, [everyone[n, :n] for n in range(3)])
    dist.gather(mine, list(got := ones(3, 6, 2)) if rank == 1 else None, 1)
    if rank == 1:
        same(got, everyone)
    dist.scatter(got := ones(2, 2), list(mine.chunk(3)) if rank == 1 else None, 1)
    same(got, everyone[1].chunk(3)[rank])
    dist.all_to_all_single(got := ones(6, 2), mine)
    same(got, everyone.chunk(3, 1)[rank].flatten(0, 1))
    dist.all_to_all(list(got := ones(3, 2, 2)), list(mine.chunk(3)))
    same(got, everyone.chunk(3, 1)[rank])
    dist.all_to_all_single(got := ones(3 * (rank + 1), 2), mine, [rank + 1] * 3, [1, 2, 3])
    same(got, everyone.split([1, 2, 3], 1)[rank].flatten(0, 1))

    # In place, and the second follows the first on the group's stream with no wait between them.
    got = mine.clone()
    dist.reduce_scatter_tensor(got.chunk(3)[rank], got, async_op=True)
    dist.all_gather_into_tensor(got, got.chunk(3)[rank], async_op=True).wait()
    same(got, everyone.sum(0))
    with pytest.raises(ValueError, match="own part"):
        dist.all_gather_into_tensor(got, got.chunk(3)[rank - 1])

    dist.all_gather_object(objects := [None] * 3, "x" * rank)
    assert objects == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}], 1)
    assert objects == [{"from": 1}]
    dist.gather_object(rank, objects := [None] * 3 if rank == 0 else None)
    assert objects == ([0, 1, 2] if rank == 0 else None)


@ranks(2, "cpu:gloo,sim:sim")
def test_one_group_serves_host_and_device(sim, rank):
    for device in ("cpu", "sim"):
        dist.all_reduce(total := torch.ones(1, device=device))
        assert total.item() == 2
    assert [each.op for each in sim.collectives()] == ["all_reduce"]
    assert dist.group.WORLD._get_sequence_number_for_group() == 1


@ranks(2)
def test_the_default_group_can_be_started_again_on_the_same_store(sim, rank):
    store = dist.FileStore("shared", 2)
    for count in (1, 2):
        dist.destroy_process_group()
        dist.init_process_group("sim", store=store, rank=rank, world_size=2)
        dist.all_reduce(total := ones(1) * count)
        assert total.item() == 2 * count


@ranks(2, "gloo")
def test_a_launch_does_not_wait_for_the_peer(sim, rank):
    group, total = dist.new_group(backend="sim"), ones(4)
    before = sim.host_waits()
    if rank == 1:
        dist.barrier()
    work = dist.all_reduce(total, group=group, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.barrier()
    work.wait()
    dist.all_reduce(total, group=group)
    assert sim.host_waits() == before
    dist.barrier(group)
    assert sim.host_waits() == before + 1
    assert total.tolist() == [4] * 4
    assert group._get_sequence_number_for_group() == 3
    launch = ("all_reduce", 16, threading.current_thread(), group.group_name)
    assert sim.collectives() == [launch, launch, ("barrier", 0, *launch[2:])]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: dist.all_reduce(torch.ones(2)), RuntimeError, "device type cpu"),
        (lambda: dist.all_gather_into_tensor(ones(2), torch.ones(2)), ValueError, "on sim"),
        (lambda: dist.all_reduce(ones(2, 3).T), ValueError, "contiguous"),
        (lambda: dist.broadcast(ones(4)[::2], 0), ValueError, "contiguous"),
        (lambda: dist.all_gather_into_tensor(ones(3), ones(2)), ValueError, "world size"),
        (lambda: dist.reduce_scatter_tensor(ones(3), ones(2)), ValueError, "world size"),
        (lambda: dist.reduce_scatter_tensor(ones(2), ones(2).half()), TypeError, "float16"),
        (lambda: dist.all_gather([ones(2), ones(2)], ones(2)), ValueError, "2 tensors for 1"),
        (lambda: dist.all_to_all_single(ones(2), ones(2), [2], [1]), ValueError, "do not split"),
        (lambda: dist.all_reduce(ones(2).short()), TypeError, "int16"),
        (lambda: dist.all_reduce(ones(2).int(), ReduceOp.BOR), ValueError, "BOR"),
        (lambda: dist.all_reduce(ones(2).bool(), ReduceOp.AVG), TypeError, "AVG"),
    ],
)
def test_what_nccl_refuses_is_refused_and_not_launched(alone, call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert dist.group.WORLD._get_sequence_number_for_group() == 0
    dist.barrier()


@pytest.mark.parametrize(
    "mistake",
    [
        lambda sim, output, source: output.sum(),
        lambda sim, output, source: output.zero_(),
        lambda sim, output, source: source.zero_(),
        lambda sim, output, source: (source.untyped_storage().resize_(0), sim.synchronize()),
        lambda sim, output, source: (output.untyped_storage().resize_(0), sim.synchronize()),
        lambda sim, output, source: dist.all_reduce(output, group=dist.new_group()),
        lambda sim, output, source: sim.new_stream().copy(torch.empty(16).byte(), output.view(torch.uint8)),
    ],
    ids=["read", "write", "write input", "free input", "free output", "other group", "download"],
)
def test_an_operand_is_out_of_bounds_until_the_wait(alone, mistake):
    output, source = ones(4), ones(4)
    alone.synchronize()
    work = dist.all_gather_into_tensor(output, source, async_op=True)
    assert source.sum().item() == 4
    with pytest.raises(
        RuntimeError, match=r"races with the earlier collective all_gather_into_tensor.*wait\(\)"
    ):
        mistake(alone, output, source)
    work.wait()


def test_a_collective_races_with_an_upload_that_compute_has_not_waited_for(alone):
    buffer, upload = ones(16, dtype=torch.uint8), alone.new_stream()
    upload.wait(alone.current_stream().record())
    upload.copy(buffer, torch.ones(16, dtype=torch.uint8))
    with pytest.raises(RuntimeError, match=r"collective all_reduce.*races with the earlier copy"):
        dist.all_reduce(buffer)
    upload.synchronize()


def test_operands_live_until_the_wait(alone):
    output = ones(256)
    gc.collect()
    before = alone.allocated_bytes()
    work = dist.all_gather_into_tensor(output, ones(256) * 3, async_op=True)
    assert alone.allocated_bytes() == before + 1024
    work.wait()
    assert alone.allocated_bytes() == before
    assert output.tolist() == [3] * 256
    del work, output
    assert alone.allocated_bytes() == before - 1024


@ranks(3)
def test_a_mismatch_is_an_error_on_all_ranks(sim, rank):
    odd = rank == 1
    for call in (
        lambda group: dist.broadcast(ones(2), 0, group) if odd else dist.all_reduce(ones(2), group=group),
        lambda group: dist.all_reduce(ones(2 + odd), group=group),
        lambda group: dist.all_reduce(ones(2).int() if odd else ones(2), group=group),
        lambda group: dist.all_reduce(ones(2), ReduceOp.MAX if odd else ReduceOp.SUM, group),
        lambda group: dist.broadcast(ones(2), int(odd), group),
    ):
        with pytest.raises(RuntimeError, match=r"do not match: rank \d launched .* but rank \d launched"):
            call(group := dist.new_group())
        with pytest.raises(RuntimeError, match="group that is closed"):
            dist.barrier(group)
    with pytest.raises(RuntimeError, match="but expect"):
        dist.all_to_all_single(ones(3 + 3 * odd), ones(3))


def launch_on_each(*groups):
    for work in [dist.all_reduce(ones(2), group=group, async_op=True) for group in groups]:
        work.wait()


@ranks(3)
def test_order_matters_across_groups(sim, rank):
    whole, pair = dist.new_group(), dist.new_group([0, 1])
    launch_on_each(*([whole] if rank == 2 else [pair, whole, pair]))
    with pytest.raises(RuntimeError, match="different orders"):
        launch_on_each(*[[whole, pair], [pair, whole], [whole]][rank])

    # No two of these ranks disagree, because they share only one group.
    ring = [dist.new_group([n, (n + 1) % 3]) for n in range(3)]
    launch_on_each(*(ring[n] for n in sorted([rank, (rank - 1) % 3])))
    with pytest.raises(RuntimeError, match=r"different orders(.*rank \d waits in all_reduce){3}"):
        launch_on_each(ring[rank], ring[rank - 1])
    dist.barrier()


@ranks(3)
def test_a_destroyed_group_a_timeout_and_a_dead_peer_end_the_wait(sim, rank):
    doomed, hasty = dist.new_group(), dist.new_group(timeout=datetime.timedelta(seconds=0.3))
    host = dist.new_group(backend="gloo")
    if rank == 2:
        dist.destroy_process_group(doomed)
    else:
        with pytest.raises(RuntimeError, match="rank 2 destroyed group"):
            dist.all_reduce(ones(2), group=doomed)
        with pytest.raises(
            RuntimeError, match=r"timed out after 0.3 s: ranks \[.*2\] did not launch all_reduce"
        ):
            dist.all_reduce(ones(2), group=hasty)
    dist.barrier(host)
    dist.barrier()
    if rank == 2:
        os._exit(0)
    with pytest.raises(RuntimeError, match="rank 2 exited without launching barrier"):
        dist.barrier()


@ranks(2, "gloo")
def test_only_a_stream_of_its_own_lets_a_thread_pass_a_collective_that_compute_waits_for(sim, rank):
    group, weight, order = dist.new_group(backend="sim"), ones(4), []
    if rank == 1:
        dist.barrier()
        dist.all_reduce(ones(1), group=group)
        return

    work = dist.all_reduce(ones(1), group=group, async_op=True)
    with pytest.raises(RuntimeError, match="did not finish"):
        work.wait(datetime.timedelta(milliseconds=1))

    def read_on_own_stream():
        with torch.Stream(sim.device):
            sim.current_stream().synchronize()
            order.append(weight.cpu().sum().item())

    def after_a_copy():
        copies = sim.new_stream()
        copies.wait(sim.current_stream().record())
        copies.synchronize()

    stuck = [threading.Thread(target=each) for each in (weight.cpu, after_a_copy, sim.synchronize)]
    free = threading.Thread(target=read_on_own_stream)
    for thread in (*stuck, free):
        thread.start()
    free.join()
    for thread in stuck:
        thread.join(0.1)
        assert thread.is_alive()
    assert order == [4]
    dist.barrier()
    for thread in stuck:
        thread.join()
    work.wait()


def trains_like_one_process(rank, wrap):
    plain = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.LayerNorm(7), torch.nn.Linear(7, 5)).to("sim")
    wrapped, batches = wrap(copy.deepcopy(plain)), torch.randn(3, 4, 5).to("sim")
    for model, rows in (plain, slice(None)), (wrapped, slice(rank, None, 2)):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in batches:
            model(batch[rows]).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    same(wrapped(batches), plain(batches))


@ranks(2)
def test_distributed_data_parallel(sim, rank):
    for unused in (False, True):
        trains_like_one_process(
            rank,
            lambda model, unused=unused: torch.nn.parallel.DistributedDataParallel(
                model, find_unused_parameters=unused
            ),
        )


@pytest.mark.slow
@ranks(2)
def test_fsdp2(sim, rank):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        mesh = dist.init_device_mesh("sim", (2,))
        for module in (model[0], model[2], model):
            fully_shard(module, mesh=mesh)
        return model

    trains_like_one_process(rank, shard)
    assert {"all_gather_into_tensor", "reduce_scatter_tensor"} <= {each.op for each in sim.collectives()}
