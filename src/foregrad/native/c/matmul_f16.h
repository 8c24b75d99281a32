// matmul.h for float16.
#pragma once

typedef u16 element;
#define load_elements load_f16
#define store_elements store_f16
#include "matmul.h"
