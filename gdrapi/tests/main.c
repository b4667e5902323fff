// Usage: cases [PART_OF_A_NAME...]
#include "support.h"

int main(int argc, char **argv) {
    return run_cases(argc, argv);
}
