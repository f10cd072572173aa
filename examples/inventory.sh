#!/bin/sh
# From a first policy to a decision, on the shop in inventory.py. Run it in this folder.
# docs/inventory.md explains what each step shows.
set -e
SHOP="env=gym env.id=inventory:Inventory-v0 env.action_mask=true num_seeds=10"

# 1. Train briefly, and compare with random play and the shopkeeper's rule.
pgrun $SHOP updates=100 output_dir=outputs/shop/first
pgrun eval outputs/shop/first --trust --against random --against inventory:reorder

# 2. Tune, and draw the curves with the rule's level.
pgrun -m $SHOP updates=500 gamma=0.9,0.99 lr=0.001,0.01 output_dir=outputs/shop/tuned
pgrun report outputs/shop/tuned --metric episode/return --metric info/stockouts --line "The rule=420"

# 3. Compare the best setting with the rule on fresh episodes, at the old demand and a higher one.
BEST=outputs/shop/tuned/gamma_0.99,lr_0.01
pgrun eval $BEST --trust --greedy --against inventory:reorder +env.kwargs.demand=5,9

# 4. Demand has risen. Fine-tune each seed for it, and compare again.
pgrun $SHOP +env.kwargs.demand=9 init.from=$BEST updates=100 output_dir=outputs/shop/busy
pgrun eval outputs/shop/busy --trust --greedy --against inventory:reorder

# 5. Export one policy, to run without pgrun.
pgrun export outputs/shop/busy/seed_0 --greedy --output outputs/shop/policy.pt2
