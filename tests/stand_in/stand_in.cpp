// One library that takes the place of all of CUDA's. See __init__.py.
#include "driver.h"
#include "libraries.h"
#include "runtime.h"

extern "C" long stand_in_count(const char* what) {
  LOCKED;
  return machine.counts[what];
}
