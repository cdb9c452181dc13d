"""Reports on a run, through hooks and trackers: its progress, metrics, TensorBoard events, profile and plot."""
