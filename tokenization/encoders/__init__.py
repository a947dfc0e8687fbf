"""The vocabularies that can be read, behind one interface."""
