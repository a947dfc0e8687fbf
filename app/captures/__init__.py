"""The capture format, and what writes it. The tools that read captures are in `app/tools/captures`."""
