"""The README's chart: each framework beside the fastest peer, for each workload."""

OURS = {"Rollflow, PyTorch": "#0b5cad", "Rollflow, TensorFlow": "#7db3e8"}
PEER = "#9a9a9a"
NO_PEERS = "Rollflow", "Floor", "Pure JAX"


def draw_speeds(speeds, path):
    """`speeds` has steps a second by workload and system."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7.5, 0.7 + 0.62 * len(speeds)), layout="constrained")
    axes = figure.subplots()
    for row, of_systems in enumerate(speeds.values()):
        peers = [name for name in of_systems if not name.startswith(NO_PEERS)]
        peer = max(peers, key=of_systems.get)
        for place, name in enumerate([*OURS, peer]):
            ratio, label = (
                of_systems[name] / of_systems[peer],
                name if name in OURS else "Fastest peer",
            )
            bar = axes.barh(row + 0.28 * (place - 1), ratio, 0.26, color=OURS.get(name, PEER))
            bar.set_label(None if row else label)
            text = f"{ratio:.1f}x" if name in OURS else peer.partition(",")[0]
            axes.bar_label(bar, [text], padding=3, fontsize=8)
    axes.set_yticks(range(len(speeds)), list(speeds))
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.set_xlabel("Training steps a second, as a multiple of the fastest peer's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
