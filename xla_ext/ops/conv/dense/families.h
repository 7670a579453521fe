// Every family of dense kernels.
#pragma once

#include "ops/conv/dense/few_channels/plan.h"
#include "ops/conv/dense/general/plan.h"
#include "ops/conv/dense/multistage/plan.h"
#include "ops/conv/dense/one_channel_backward/plan.h"
#include "ops/conv/dense/single_wave/plan.h"
#include "ops/conv/dense/sm90_resident_16bit/plan.h"
#include "ops/conv/dense/sm90_resident_tf32/plan.h"
#include "ops/conv/dense/sm90_specialized/plan.h"
#include "ops/conv/rates.h"
#include "ops/conv/select.h"

namespace jax_ops::dense {

using Families = Selector<Problem, Arguments,                                            //
                          multistage::FpropFamily, multistage::WgradFamily,              //
                          sm90_specialized::FpropFamily, sm90_specialized::WgradFamily,  //
                          sm90_resident_16bit::Family,                                   //
                          sm90_resident_tf32::Family,                                    //
                          single_wave::Family,                                           //
                          few_channels::SpreadFamily, few_channels::GatherFamily,        //
                          one_channel_backward::Family,                                  //
                          general::Family>;

}  // namespace jax_ops::dense
