"""What Linux reports about the CPU."""

from pathlib import Path

_CPUINFO_PATH = Path("/proc/cpuinfo")


def read_cpuinfo_line(*field_names: str) -> str:
    """Return the first line of /proc/cpuinfo for one of `field_names`, or "" if there is none."""
    lines = _CPUINFO_PATH.read_text().splitlines() if _CPUINFO_PATH.exists() else []
    return next((line for line in lines if line.startswith(field_names)), "")
