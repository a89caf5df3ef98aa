"""System checks, registered when the app is ready."""
