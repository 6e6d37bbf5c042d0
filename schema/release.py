"""Which release of recipec is running."""


def own_version() -> str:
    """It is "unknown" in a checkout that is not installed."""
    from importlib import metadata  # slow to import, and serving never asks

    try:
        return metadata.version("recipec")
    except metadata.PackageNotFoundError:
        return "unknown"
