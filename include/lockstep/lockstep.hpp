#pragma once

// All of Lockstep. docs/api.md is the guide to it.

#include "lockstep/adamw.hpp"
#include "lockstep/checkpoints.hpp"
#include "lockstep/context.hpp"
#include "lockstep/error.hpp"
#include "lockstep/layers.hpp"
#include "lockstep/loaded.hpp"
#include "lockstep/losses.hpp"
#include "lockstep/options.hpp"
#include "lockstep/parameter.hpp"
#include "lockstep/pieces.hpp"
#include "lockstep/rendezvous.hpp"
#include "lockstep/rope.hpp"
#include "lockstep/sharded_adamw.hpp"
#include "lockstep/step_report.hpp"
#include "lockstep/tensor.hpp"
#include "lockstep/types.hpp"
#include "lockstep/version.hpp"
#include "lockstep/world.hpp"
