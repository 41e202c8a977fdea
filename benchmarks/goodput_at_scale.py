"""Simulates a year of a sharded run on many GPUs, with the interval that Onward would choose.

python benchmarks/goodput_at_scale.py [SECONDS_LOST_TO_A_GIGABYTE]

What a save costs for each gigabyte of a process's state is measured, on a CPU. All else is assumed.
"""

import random
import sys

from onward.checkpoint.cadence import SaveCost, choose_interval

YEAR = 365 * 86_400
LIFE_OF_A_GPU = 54 * 86_400 / 419 * 16_384  # Llama 3 had 419 interruptions in 54 days on 16,384
# GPUs, and parameters of 12 bytes each.
JOBS = ((8, 7e9), (512, 7e9), (8, 70e9), (512, 70e9), (16_384, 405e9))
BYTES_A_SECOND_A_HOST, GPUS_A_HOST, BYTES_A_SECOND = 1.6e9, 8, 2e12
HANGS, HANG_SECONDS = 0.1, 330  # the share of failures that only the watchdog ends
CHECKS, WITNESS_SECONDS = 0.004, 0.04
RESTART_SECONDS = (60, 180, 300)  # until the processes are back, before they read the checkpoint


def simulate(gpus: int, parameters: float, seconds_a_gigabyte: float, restart: float) -> tuple[float, float]:
    """Give the goodput and the last interval."""
    chance, size = random.Random(0), 12 * parameters
    write = size / min(BYTES_A_SECOND, BYTES_A_SECOND_A_HOST * gpus / GPUS_A_HOST)
    cost = SaveCost(WITNESS_SECONDS + seconds_a_gigabyte * size / gpus / 1e9, write, int(size / gpus))
    wall = uptime = useful = interval = 0.0
    failures = 0
    while wall < YEAR:
        life, spent = min(chance.expovariate(gpus / LIFE_OF_A_GPU), YEAR), 0.0
        while True:
            interval, _ = choose_interval(cost, uptime + spent, failures, is_local=True)
            if spent + interval + cost.seconds + write > life:
                break
            spent, useful = spent + interval + cost.seconds, useful + interval * (1 - CHECKS)
        uptime, failures = uptime + life, failures + 1
        wall += life + restart + write + HANG_SECONDS * (chance.random() < HANGS)
    return useful / wall, interval


def main(seconds_a_gigabyte: float = 0.125 / 0.605) -> None:
    restarts = " | ".join(f"restart in {each // 60} min" for each in RESTART_SECONDS)
    print(f"| GPUs | parameters | hours between failures | interval, s | {restarts} |\n" + "|---" * 7 + "|")
    for gpus, parameters in JOBS:
        results = [simulate(gpus, parameters, seconds_a_gigabyte, each) for each in RESTART_SECONDS]
        facts = (
            f"{gpus:,}",
            f"{parameters / 1e9:.0f}B",
            f"{LIFE_OF_A_GPU / gpus / 3600:,.1f}",
            f"{results[0][1]:.0f}",
        )
        print("", *facts, *(f"{share:.1%}" for share, _ in results), "", sep=" | ")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
