"""The state machine of the controller. Events come in with their time; nothing here does I/O."""
