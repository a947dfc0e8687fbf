"""What the offline tools' report pages share: the frame, its styles, and the geometry of plots."""
