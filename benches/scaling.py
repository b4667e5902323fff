"""How an endpoint's time and memory grow with ten times the rows, and ten times the peers.

Give it the command and any of its flags: `python benches/scaling.py gdr-window netbw -d 0`.
"""

import json
import subprocess
import sys

# Each is what grows, and the flags before and after. Every peer moves 50 blocks.
CASES = [
    ("rows", "--block 256 --blocks 100000", "--block 256 --blocks 1000000"),
    ("peers", "--peers 16 --blocks 800", "--peers 160 --blocks 8000"),
]


def measure(flags: str) -> dict[str, float]:
    command = [*sys.argv[1:], "--only", "scattered", "--json", *flags.split()]
    summary = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    figures = {
        f"{verb}, ms": 1e3 * summary["works"][0][f"{verb}_seconds"] for verb in ["write", "read"]
    }
    for end in ["caller", "owner"]:
        for kind in ["host_memory", "page_locked"]:
            figures[f"{end}'s {kind}, MiB"] = summary[end][kind] / (1 << 20)
    return figures


def main() -> None:
    for name, few, many in CASES:
        print(f"Ten times the {name}: {few}, and then {many}")
        before, after = measure(few), measure(many)
        for what, figure in before.items():
            ratio = f"{after[what] / figure:5.1f} times" if figure else ""
            print(f"  {what:28} {figure:8.1f} {after[what]:8.1f}  {ratio}")


if __name__ == "__main__":
    main()
