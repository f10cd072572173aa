# Any Gymnasium environment: give env.id.
id: null
