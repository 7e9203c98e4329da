extends: leaderboard-office31
title: Office-31, task by task
average: true
ranks: false
rows: [{tasks: [office31]}]
