"""HLO and StableHLO modules."""
