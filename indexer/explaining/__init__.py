"""Why a match ends where it does. Changes nothing, does no I/O and reads no clock."""
