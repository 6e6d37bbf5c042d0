"""Which releases of recipec and its tools are installed."""


def installed_version(distribution: str) -> str | None:
    from importlib import metadata  # slow to import, and serving never asks

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def own_version() -> str:
    """It is "unknown" in a checkout that is not installed."""
    return installed_version("recipec") or "unknown"
