#include <scalekeeper/properties/fuzz.hpp>

#include "halve_and_double.hpp"

SCALEKEEPER_FUZZ_TARGET(HalveAndDouble);
