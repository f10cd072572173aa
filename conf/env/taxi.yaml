id: Taxi-v4
action_mask: true
