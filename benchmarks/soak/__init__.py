"""Mixed requests on mocks while workers are killed and frozen, with every answer checked."""
