"""Layers over Gloo, with a process for each rank."""

import functools
import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import moefuse
from small_layer import H, randn, tokens

EXPERTS, TOP_K, WIDTH = 11, 3, 64
ROUTING = moefuse.Routing(EXPERTS, TOP_K, score="sigmoid", normalize=True)
PATIENCE_SECONDS = 120
# How long a rank waits for one that has failed.
PEER_SECONDS = 2


def make_layer(group=None, routing=ROUTING, **options):
    def experts(count, seed, own=slice(None)):
        gate_up, down = randn(count, 2 * WIDTH, H, seed=seed), randn(count, H, WIDTH, seed=seed + 1)
        return moefuse.Experts(gate_up[own].bfloat16() / 16, down[own].bfloat16() / 8)

    own = moefuse.experts_of(group, EXPERTS) if group else range(EXPERTS)
    return moefuse.Layer(
        randn(EXPERTS, H, seed=1) / 16,
        routing,
        experts(EXPERTS, 2, slice(own.start, own.stop)),
        shared=experts(1, 4),
        shared_gate=randn(1, H, seed=6) / 16,
        group=group,
        **options,
    )


def serve(scenarios, rank, ranks, store, arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(store, ranks), rank=rank, world_size=ranks)
    for scenario in scenarios:
        scenario(dist.group.WORLD, rank, *arguments)
    # A group with a dead member cannot be shut down in order.
    os._exit(0)


def exit_codes(tmp_path, ranks, scenarios, *arguments):
    # Importing PyTorch once is most of what this saves.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch.distributed", "ml_dtypes", "pytest"])
    store = str(tmp_path / "store")
    processes = [
        context.Process(target=serve, args=(scenarios, rank, ranks, store, arguments), daemon=True)
        for rank in range(ranks)
    ]
    for process in processes:
        process.start()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for process in processes:
        process.join(max(deadline - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def uneven_and_idle_ranks(group, rank):
    layer, whole = make_layer(group), make_layer()
    for call, count in enumerate([1, 0, 7 * rank, 40 * (rank == 1), 33]):
        x = tokens(count, seed=10 * call + rank, dtype=torch.float32)
        assert torch.equal(layer(x), whole(x))


def every_token_to_one_rank(group, rank):
    x, replay = tokens(20, seed=rank), torch.tensor([[EXPERTS - 1, -1, EXPERTS - 1]] * 20)
    counts = torch.zeros(EXPERTS, dtype=torch.int64)
    y = make_layer(group)(x, replay=replay, counts=counts)
    assert torch.equal(y, make_layer()(x, replay=replay))
    assert counts.tolist() == [0] * (EXPERTS - 1) + [40]


def logits_a_scale_and_skipped_rows(group, rank):
    def make(group=None, **options):
        own = moefuse.experts_of(group, EXPERTS) if group else range(EXPERTS)
        gate, up = randn(2, EXPERTS, WIDTH, H, seed=1)[:, own] / 16
        down = randn(EXPERTS, H, WIDTH, seed=2)[own]
        experts = moefuse.Experts(gate, down, up=up, **{"output_scale": 1.7} | options)
        return moefuse.Layer(None, ROUTING, experts, group=group)

    x, skip = tokens(9, seed=rank, dtype=torch.float32), torch.arange(9) % 3 == 0
    x[skip] = torch.nan
    layer, extras = make(group), {"logits": randn(9, EXPERTS, seed=rank), "skip": skip}
    layer.warm("float32")
    assert torch.equal(layer(x, **extras), make()(x, **extras))
    with pytest.raises(ValueError, match="'output_scale: 1' on rank 0 and 'output_scale: 2'"):
        make(group, output_scale=1.0 + rank)
    with pytest.raises(ValueError, match="expert_map: expected none"):
        make(group, expert_map=torch.zeros(EXPERTS, dtype=torch.int32))


def disagreements_are_errors_on_every_rank(group, rank):
    scaled = moefuse.Routing(EXPERTS, TOP_K, score="sigmoid", normalize=True, scale=2.5)
    with pytest.raises(ValueError, match=r"'scale: 1' on rank 0 and 'scale: 2\.5' on rank 1"):
        make_layer(group, scaled if rank == 1 else ROUTING)
    with pytest.raises(ValueError, match="max_tokens: expected None for a layer on the CPU"):
        make_layer(group, max_tokens=8)
    layer = make_layer(group)
    with pytest.raises(ValueError, match="x: expected one dtype on all ranks"):
        layer(tokens(2, dtype=torch.float16 if rank else torch.float32))
    assert torch.equal(layer(tokens(2)), make_layer()(tokens(2)))


def the_last_rank_is_killed_within_a_call(group, rank):
    from moefuse._transport import Transport

    exchanges, all_to_all = [], Transport._all_to_all

    def counted(*arguments):
        exchanges.append(None)
        # The set-up makes one, and a call makes four.
        if rank == group.size() - 1 and len(exchanges) == 1 + 4 + 3:
            os.kill(os.getpid(), signal.SIGKILL)
        return all_to_all(*arguments)

    Transport._all_to_all = counted
    layer = make_layer(group, timeout=10)
    assert torch.equal(layer(tokens(30)), make_layer()(tokens(30)))
    with pytest.raises(RuntimeError):
        layer(tokens(30))


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_ranks_give_the_bits_of_one_device_until_one_is_killed(tmp_path, ranks):
    scenarios = [
        uneven_and_idle_ranks,
        every_token_to_one_rank,
        logits_a_scale_and_skipped_rows,
        disagreements_are_errors_on_every_rank,
        the_last_rank_is_killed_within_a_call,
    ]
    assert exit_codes(tmp_path, ranks, scenarios) == [0] * (ranks - 1) + [-signal.SIGKILL]


def one_rank_never_arrives(group, rank, flag):
    layer = make_layer(group, timeout=3)
    while rank == 1 and not flag.exists():
        time.sleep(0.1)
    if rank == 0:
        with pytest.raises(RuntimeError, match=r"(?i)timed? ?out"):
            layer(tokens(1))
        flag.touch()


def test_a_rank_that_never_arrives_is_an_error(tmp_path):
    assert exit_codes(tmp_path, 2, [one_rank_never_arrives], tmp_path / "failed") == [0, 0]


def fail_once(name, call, failure):
    """Runs `failure` before that call of a method of the transport."""
    from moefuse._transport import Transport

    method, calls = getattr(Transport, name), itertools.count(1)

    def failing(*arguments):
        if armed and next(calls) == call:
            failure()
        return method(*arguments)

    armed = []
    setattr(Transport, name, failing)
    return lambda: armed.append(True)


def assert_all_raise(group, layers):
    calls = [functools.partial(layer, tokens(30)) for layer in layers]
    for call in [*calls, *(layer.check for layer in layers), lambda: make_layer(group)]:
        with pytest.raises(RuntimeError, match="the ranks are out of step"):
            call()


def one_rank_runs_out_of_memory(world, rank):
    def run_out():
        raise MemoryError

    # Before the first exchange, and before the second, third and fourth.
    for allocation in (1, 9, 12, 14):
        group = dist.new_group()
        arm = fail_once("_allocate", allocation, run_out)
        layers = [make_layer(group, timeout=PEER_SECONDS) for _ in range(2)]
        if rank == 0:
            arm()
        with pytest.raises(MemoryError if rank == 0 else RuntimeError):
            layers[0](tokens(30))
        assert_all_raise(group, layers)
        dist.barrier(world)
    assert torch.equal(make_layer(world)(tokens(3)), make_layer()(tokens(3)))


def one_rank_leaves_out_a_layer(world, rank):
    group = dist.new_group()
    layers = [make_layer(group) for _ in range(2)]
    if rank == 0:
        with pytest.raises(ValueError, match="x: expected"):
            layers[0](tokens(30)[:, :8])
    with pytest.raises(RuntimeError, match="expected all ranks in one layer"):
        layers[1 - rank](tokens(30))
    assert_all_raise(group, layers)


def ctrl_c_while_waiting(world, rank):
    group = dist.new_group()
    interrupt = threading.Timer(PEER_SECONDS / 4, os.kill, (os.getpid(), signal.SIGINT))
    arm = fail_once("_all_to_all", 1, interrupt.start)
    layer = make_layer(group, timeout=PEER_SECONDS)
    if rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        arm()
        with pytest.raises(KeyboardInterrupt):
            layer(tokens(1))
        assert_all_raise(group, [layer])
    dist.barrier(world)


def test_after_a_failure_within_a_call_every_later_call_raises(tmp_path):
    scenarios = [one_rank_runs_out_of_memory, one_rank_leaves_out_a_layer, ctrl_c_while_waiting]
    assert exit_codes(tmp_path, 2, scenarios) == [0, 0]


@pytest.mark.full
def test_python_can_exit_straight_after_a_time_out(tmp_path):
    program = """
from test_distributed import *

peer = os.fork()
store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("gloo", store=store, rank=int(peer == 0), world_size=2)
dist.barrier()
layer = make_layer(dist.group.WORLD, timeout=PEER_SECONDS)
if peer == 0:
    time.sleep(2 * PEER_SECONDS)
    os._exit(0)
# Gloo's thread then cannot get the GIL before the interpreter ends.
sys.setswitchinterval(10)
with pytest.raises(RuntimeError):
    layer(tokens(1))
"""
    command = [sys.executable, "-c", program, tmp_path / "store"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    subprocess.run(command, env=env, check=True, timeout=PATIENCE_SECONDS)


def loads_its_own_experts(group, rank, folders):
    x = randn(9 * rank, 128, seed=rank)
    for folder in folders:
        layer = moefuse.Layer.from_pretrained(folder, layer=1, group=group)
        assert torch.equal(layer(x), moefuse.Layer.from_pretrained(folder, layer=1)(x))


def test_checkpoints_in_each_layout(tmp_path):
    from small_models import build

    # Experts apart, stacked with biases, stacked with gate and up apart, and with identities.
    folders = [tmp_path / name for name in ("deepseek_v3", "gpt_oss", "step3p7", "longcat_flash")]
    for folder in folders:
        build(folder.name).save_pretrained(folder)
    assert exit_codes(tmp_path, 4, [loads_its_own_experts], folders) == [0] * 4


def test_a_token_limit_needs_a_group():
    with pytest.raises(ValueError, match="max_tokens: expected None without a group, got 8"):
        make_layer(max_tokens=8)
