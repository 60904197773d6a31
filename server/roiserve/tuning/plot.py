"""A scatter plot in plain text."""

from collections.abc import Mapping

_WIDTH, _HEIGHT = 60, 12


def plot_speed_against_loss(points: Mapping[str, tuple[float, float]], budget: float) -> list[str]:
    """Draws each letter at its speed-up and loss, and the budget as a line.

    Where two fall on one place, the earlier is drawn there and the later to its right. A loss of
    over four times the budget is drawn in the top row, so that it does not flatten the others.
    """
    speeds, losses = zip(*points.values(), strict=True)
    low, high = min(*losses, 0), min(max(*losses, budget), 4 * max(budget, 1))
    slowest, fastest = min(speeds), max(speeds)

    def place(value: float, start: float, end: float, cells: int) -> int:
        share = (value - start) / (end - start) if end > start else 0
        return round(min(share, 1) * (cells - 1))

    rows = [[" "] * (_WIDTH + len(points)) for _ in range(_HEIGHT)]
    budget_row = place(budget, low, high, _HEIGHT)
    rows[budget_row][:_WIDTH] = "." * _WIDTH
    for letter, (speed, loss) in points.items():
        row, column = rows[place(loss, low, high, _HEIGHT)], place(speed, slowest, fastest, _WIDTH)
        while row[column].isalpha():
            column += 1
        row[column] = letter

    top = f"{high:.1f}{'+' * (max(losses) > high)}"
    ticks = {0: f"{low:.1f}", _HEIGHT - 1: top, budget_row: "budget"}
    lines = [
        f"{ticks.get(index, ''):>6} |{''.join(row)}".rstrip() for index, row in enumerate(rows)
    ]
    axis = (
        f"{slowest:.1f}x".ljust(_WIDTH // 2 - 4)
        + "speed-up"
        + f"{fastest:.1f}x".rjust(_WIDTH // 2 - 4)
    )
    return [f"{'loss':>6}", *reversed(lines), f"{'':6} +{'-' * _WIDTH}", f"{'':8}{axis}"]
