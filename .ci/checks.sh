# shellcheck shell=bash
# Sourced by lint, bindings and package. They run little or none of what they compile, so they share
# an unoptimised build folder, and can run beside the tests.
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-target}")/checks
export CARGO_TARGET_DIR CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_PROFILE_DEV_DEBUG=0

is_exhaustive() { [[ ${GDR_TEST_EXHAUSTIVE:-0} != 0 ]]; }
