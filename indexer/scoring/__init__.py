"""From token ids to ranked pods. Changes nothing, does no I/O and reads no clock."""
