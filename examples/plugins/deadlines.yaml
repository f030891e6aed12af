# Gives a user's tasks a head start as their deadline nears: nothing until a week before it, and 48 hours at the end.
#
#   sublet plugin load examples/plugins/deadlines.yaml
#   echo 'ann: 2031-05-15T12:00:00Z' | sublet plugin push deadlines -
name: deadlines
precedence: |
  user in data && timestamp(data[user]) > now && timestamp(data[user]) - now < duration('168h')
    ? 48.0 * (1.0 - double((timestamp(data[user]) - now).getHours()) / 168.0)
    : 0.0
