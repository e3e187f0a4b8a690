# The tests run `buf breaking` against released.binpb. At each release, renew it with:
#   buf build proto --exclude-source-info -o proto/released.binpb
version: v2
lint:
  use: [STANDARD]
breaking:
  use: [FILE]
