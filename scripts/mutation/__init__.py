"""Plants faults in a copy of the sources, and reports which layers of checks catch each."""
