"""Two processes, each with its own tokens, which vLLM gathers and scatters around the layer."""

import multiprocessing
from contextlib import ExitStack

import torch
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

from checkpoints import BOUND, worst_error
from harness import Loaded, configure, expected, tokens
from models import Model

MODEL = Model("deepseek", experts=16, top_k=4)
COUNTS = [5, 7]


def all_gatherv(self, tensors, dim, sizes):
    """vLLM has these two for NCCL."""
    parts = [None] * self.world_size
    torch.distributed.all_gather_object(parts, tensors, self.cpu_group)
    return [torch.cat(column) for column in zip(*parts, strict=True)]


def reduce_scatterv(self, tensor, dim, sizes):
    torch.distributed.all_reduce(tensor, group=self.cpu_group)
    return tensor.split(sizes)[self.rank_in_group]


def work(rank, folder, expert_parallel):
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = all_gatherv, reduce_scatterv
    config = configure(folder, data_parallel_size=2, enable_expert_parallel=expert_parallel)
    config.parallel_config.data_parallel_rank = rank
    store = f"file://{folder}/store{expert_parallel}"
    with ExitStack() as stack, set_current_vllm_config(config):
        torch.distributed.init_process_group("gloo", store, world_size=2, rank=rank)
        stack.callback(distributed.destroy_distributed_environment)
        stack.callback(distributed.destroy_model_parallel)
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel()

        loaded, x = Loaded(MODEL.family, config), tokens(MODEL).split(COUNTS)[rank]
        assert loaded.line.endswith("bf16, top-k and experts.")
        actual = loaded(x, num_tokens=len(x), num_tokens_across_dp=torch.tensor(COUNTS))
    # The gate ran in vLLM, which rounds its logits.
    assert worst_error(actual, expected(MODEL, x, rounded=True)) < BOUND


def both_ways(rank, folder):
    for expert_parallel in (False, True):
        work(rank, folder, expert_parallel)


def test_each_rank_gets_its_own_tokens_result(tmp_path):
    context = multiprocessing.get_context("spawn")
    with context.Pool(2) as pool:
        work = pool.starmap_async(both_ways, [(0, MODEL.save(tmp_path)), (1, tmp_path)], 1)
        work.get(timeout=600)
