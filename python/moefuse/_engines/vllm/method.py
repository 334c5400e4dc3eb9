"""A quantisation method that loads as vLLM's own does, and runs the experts on moefuse."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from moefuse._engines.binding import Binding
from moefuse._engines.parts import in_parts, longest_part
from moefuse._engines.repack import convert_while_loading, empty_parameters
from moefuse._engines.support import require_support
from moefuse._engines.vllm.features import require_features
from moefuse._engines.vllm.formats import GPT_OSS, ONLINE, method_without_back_end, recipe_of
from moefuse._engines.weights import Recipe, Tensors
from moefuse._layer import Experts

# Marlin's tables for reordered groups, which take gigabytes in a large model, and the zero points
# that GPTQ stores even for symmetric weights.
_UNUSED = [
    f"{projection}_{table}"
    for projection in ("w13", "w2")
    for table in ("g_idx", "weight_g_idx", "g_idx_sort_indices", "qzeros")
]


def fused_method(layer: Any, make_stock: Callable[[], Any]) -> Any:
    """Raises `Declined` if the layer is to stay with vLLM."""
    require_features(layer)
    stock = method_without_back_end(make_stock)
    recipe, moe = recipe_of(layer, stock), layer.moe_config
    sizes = moe.num_experts, moe.experts_per_token, moe.hidden_dim
    require_support(recipe, current_platform.device_type, *sizes)
    method: Any = object.__new__(_fused_class(stock.__class__))
    method.__dict__.update(vars(stock), recipe=recipe, binding=Binding(method.warm_experts))
    method.longest_part = longest_part(moe.num_experts, moe.experts_per_token)
    return method


@cache
def _fused_class(stock: type) -> type:
    # The weight loaders branch on the class's name.
    return type(stock.__name__, (FusedMethod, stock), {})


class FusedMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """Comes before one of vLLM's methods, of which `create_weights` remains."""

    moe: Any
    recipe: Recipe
    binding: Binding[Experts]
    longest_part: int

    is_monolithic = False
    skip_forward_padding = False
    has_unpadded_output = False
    supports_eplb = True
    supports_pre_processed_weights = False
    supports_expert_substitution = False
    accepts_quantized_input = False

    def maybe_roundup_sizes(self, hidden: int, width: int, *others: Any) -> tuple[int, int]:
        if type(self).__name__ in ONLINE:
            return super().maybe_roundup_sizes(hidden, width, *others)  # type: ignore[no-any-return]
        # gpt-oss gives each rank whole scale blocks, and the last rank what is left.
        return hidden, self.recipe.padded_width(width) if type(self).__name__ == GPT_OSS else width

    def create_weights(self, layer: Any, *sizes: Any, **attributes: Any) -> None:
        super().create_weights(layer, *sizes, **attributes)
        for name, data in empty_parameters(self.recipe, layer).items():
            getattr(layer, name).data = data
        convert_while_loading(self.recipe, layer)

    def process_weights_after_loading(self, layer: Any) -> None:
        """A reload runs this on temporary tensors, so nothing is borrowed here."""
        if type(self).__name__ in ONLINE:
            super().process_weights_after_loading(layer)
        if type(self).__name__ == GPT_OSS:
            self._clear_unloaded(layer)
        for name, padded in self.recipe.padding(layer).items():
            _replace(layer, name, padded)
        for name in _UNUSED:
            if hasattr(layer, name) and name not in self.recipe.names().values():
                # A later load still looks them up, and a load balancer wants a row for each expert.
                stub = getattr(layer, name).new_zeros(layer.local_num_experts, 1)
                _replace(layer, name, stub, weight_loader=_discard)

    def _setup_kernel(self, layer: Any, *quantised: Any, **input_scales: Any) -> None:
        """Online quantisation hands over its result here."""
        names = self.recipe.names()
        arguments = "gate_up", "down", "gate_up_scale", "down_scale"
        for argument, tensor in zip(arguments, quantised, strict=False):
            replace_parameter(layer, names[argument], tensor)

    def _clear_unloaded(self, layer: Any) -> None:
        """A reload in vLLM 0.26 leaves the rest of the last rank's width uninitialised."""
        width = self.moe.intermediate_size_per_partition
        loaded = max(self.moe.intermediate_size - self.moe.tp_rank * width, 0)
        for name, tensor in self.recipe.tensors(layer).items():
            if tensor is not None and name != "down_bias" and loaded < width:
                axis = 2 if name.startswith("down") else 1
                size = tensor.shape[axis]
                start = size * loaded // width
                tensor.data.narrow(axis, start, size - start).zero_()

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_make_prepare_finalize(self, routing_tables: Any = None) -> None:
        return None

    def tensors(self, layer: Any) -> Tensors:
        return {**self.recipe.tensors(layer), "expert_map": layer.expert_map}

    def warm_experts(self, tensors: Tensors) -> Experts:
        experts = self.recipe.experts(tensors)
        experts.warm(self.moe.experts_per_token, self.moe.in_dtype)
        return experts

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> torch.Tensor:
        """The runner calls the shared experts itself."""
        experts = self.binding(self.tensors(layer))
        return in_parts(experts, self.longest_part, x, topk_ids, topk_weights.float())


def _discard(*arguments: Any, **keywords: Any) -> bool:
    return True


def _replace(layer: Any, name: str, tensor: torch.Tensor, **attributes: Any) -> None:
    """Keeps what the loader knows of the parameter, since trainers also load straight into it."""
    known = vars(getattr(layer, name)) | attributes
    replace_parameter(layer, name, tensor)
    vars(getattr(layer, name)).update(known)
