// The checks of what a call reads and writes about its routing.
#pragma once

#include <initializer_list>

#include "core/argument.h"
#include "moefuse/layer.h"

namespace moefuse {

// Comes before the check of `x`, whose width would otherwise get the blame.
void require_router_input(const LayerSpec& spec, const Extras& extras);

// `input` has a row for each token.
void check_written_choice(const Argument& ids, const Argument& weights, const Routing& routing,
                          const Argument& input);

// `outputs` are the call's own. They and `x` have been checked.
void check_extras(const LayerSpec& spec, const Argument& x, const Extras& extras,
                  std::initializer_list<Argument> outputs);

// The same for experts alone, which have no use for what concerns a router.
void check_experts_extras(const Argument& x, const Extras& extras, const Argument& out);

}  // namespace moefuse
