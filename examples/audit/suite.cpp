#include <scalekeeper/properties/gtest.hpp>

#include "halve_and_double.hpp"

SCALEKEEPER_AUDIT_SUITE(HalveAndDouble);
