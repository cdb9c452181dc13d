"""What a run says about itself: its progress, metrics, TensorBoard events, profile and plot."""
