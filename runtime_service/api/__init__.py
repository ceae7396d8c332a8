"""The protocols that the runtime speaks. Protobuf stops here."""
