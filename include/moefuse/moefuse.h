#pragma once

#include "moefuse/distributed.h"
#include "moefuse/error.h"
#include "moefuse/layer.h"
#include "moefuse/spec.h"
#include "moefuse/tensor.h"
