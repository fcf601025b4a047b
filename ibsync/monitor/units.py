"""Numbers as people read them."""


def format_count(value: float) -> str:
    """Format a number with thousands separators, or with one decimal if it is under 100."""
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def format_duration(seconds: float) -> str:
    """Format a time as H:MM:SS, with days before it if there are any."""
    minutes, rest_s = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{f'{days} d ' if days else ''}{hours}:{minutes:02}:{rest_s:02}"
