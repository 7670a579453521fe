// Every family of depthwise kernels.
#pragma once

#include "ops/conv/depthwise/direct/plan.h"
#include "ops/conv/depthwise/general/plan.h"
#include "ops/conv/depthwise/register_window/plan.h"
#include "ops/conv/depthwise/short_rows/plan.h"
#include "ops/conv/depthwise/sm90_banded/plan.h"
#include "ops/conv/depthwise/step/plan.h"
#include "ops/conv/depthwise/tiled/plan.h"
#include "ops/conv/depthwise/warp_shuffle/plan.h"
#include "ops/conv/rates.h"
#include "ops/conv/select.h"

namespace jax_ops::depthwise {

using Families = Selector<Problem, Arguments,       //
                          direct::Family,           //
                          short_rows::Family,       //
                          register_window::Family,  //
                          warp_shuffle::Family,     //
                          tiled::Family,            //
                          sm90_banded::Family,      //
                          step::Family,             //
                          general::Family>;

}  // namespace jax_ops::depthwise
