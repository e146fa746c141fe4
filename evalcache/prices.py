"""What a model's tokens cost. A price that is not known is None, and never zero."""

import math


def as_dollars(amount: float) -> str:
    """Spell an amount with cents, or with two significant digits if it is below ten cents."""
    if amount == 0 or amount >= 0.1:
        return f"${amount:,.2f}"
    return f"${amount:.{1 - math.floor(math.log10(amount))}f}"
