"""Records engines' events in capture files, and replays them through the code that live ones take."""
