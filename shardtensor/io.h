#pragma once

// Arrays and checkpoints in files. This is a library of its own, shardtensor_io.

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/checkpoint.h"
#include "shardtensor/shardtensor.h"
