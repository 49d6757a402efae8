from tokmap.cli import main

main()
