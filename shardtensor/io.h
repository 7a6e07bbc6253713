#pragma once

// Arrays, time series, checkpoints and data sets in files. This is a library of its own,
// shardtensor_io.

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/io/data/loader.h"
#include "shardtensor/io/safetensors.h"
#include "shardtensor/io/series.h"
#include "shardtensor/shardtensor.h"
